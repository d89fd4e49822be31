"""Writes and reads H.264 videos with PyAV."""

import zlib
from pathlib import Path


class Video:
    """Encodes each frame as it is given. The file cannot be decoded until it is closed."""

    def __init__(self, path, buffered):
        import av

        # x264 and the muxer hold back dozens of frames, unless both are told not to.
        self.container = av.open(str(path), "w", options={} if buffered else {"flush_packets": "1"})
        self.stream = self.container.add_stream("h264", rate=10)
        tuning = {} if buffered else {"tune": "zerolatency"}
        # Unless it is cpu-independent, x264 may encode the same frames differently in each run.
        self.stream.options = {"crf": "22", "x264-params": "cpu-independent=1", **tuning}
        self.stream.pix_fmt = "yuv420p"
        self.stream.codec_context.thread_count = 1

    def add(self, image):
        import av

        if not self.stream.codec_context.is_open:
            self.stream.height, self.stream.width = image.shape[:2]
        self.container.mux(self.stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))

    def close(self):
        self.container.mux(self.stream.encode())
        self.container.close()


def frames_of(path):
    """A checksum of each frame, or None if the video is not whole."""
    import av

    try:
        with av.open(str(path)) as container:
            stream = container.streams.video[0]
            stream.codec_context.thread_count = 1
            # A decoder would otherwise paint over damage.
            stream.codec_context.options = {"err_detect": "explode"}
            frames = [
                zlib.crc32(frame.to_ndarray().tobytes()) for frame in container.decode(stream)
            ]
            return frames if len(frames) == stream.frames else None
    except (av.FFmpegError, IndexError):
        return None


def videos_in(folder):
    return {path.name: frames_of(path) for path in sorted(Path(folder).glob("*.mp4"))}
