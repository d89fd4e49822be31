# The test double of CUDA, NVIDIA's own headers and runtimes, and the test for a real GPU.

.PHONY: cuda-double gpu-wheels test-gpu

DOUBLE := $(addprefix $(BUILD)/double/,libcuda.so.1 libcudart.so.12 libEGL.so.1)
cuda-double: $(DOUBLE)
$(BUILD)/c-tests: | $(DOUBLE)

$(BUILD)/double/libcuda.so.1: $(BUILD)/tests/gpu/double.o
	@mkdir -p $(@D)
	$(LINK) -shared -Wl,-soname,$(@F) $< -o $@

# The runtime is only a name: dlsym goes on to find its functions in the driver.
$(BUILD)/double/libcudart.so.12: $(BUILD)/double/libcuda.so.1
	$(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN',--no-as-needed $< -o $@

$(BUILD)/double/libEGL.so.1: $(BUILD)/tests/gpu/double_egl.o $(BUILD)/double/libcuda.so.1
	$(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN' $^ -o $@

# Off the path, so that only the tests that name them find them.
CUDA_11 := nvidia-cuda-runtime-cu11==11.8.89
CUDA_12 := nvidia-cuda-runtime-cu12==12.9.79
CUDA_13 := nvidia-cuda-runtime==13.5.76 nvidia-cuda-crt==13.5.79
venv: $(addprefix $(VENV)/cuda-,11 12 13)
$(VENV)/cuda-%: | $(VENV)/develops
	$(VENV_PYTHON) -m pip install --quiet --no-deps --target $@ $(CUDA_$*)

# Pure Python, so that they suit whichever interpreter has torch.
WHEELS ?= build/gpu-wheels
gpu-wheels: $(WHEELS) ## download what test-gpu needs, to run it offline
$(WHEELS):
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --dest $@.part \
		gymnasium==1.1.1 farama-notifications==0.0.4 cloudpickle==3.1.1 threadpoolctl==3.6.0
	mv $@.part $@

test-gpu: $(WHEELS) ## check delivery and placement on a real GPU, with PYTHON's torch
	@$(MAKE) --no-print-directory -s -j$(JOBS) package
	@for wheel in $(WHEELS)/*.whl; do $(PYTHON) -m zipfile -e $$wheel build/gpu-site || exit; done
	PYTHONPATH=$(CURDIR)/python:$(CURDIR)/build/gpu-site$${PYTHONPATH:+:$$PYTHONPATH} \
		$(PYTHON) tests/gpu/real_gpu.py $(DEVICE)
