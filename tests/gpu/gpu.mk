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

# For a machine with another Python, name its version: make gpu-wheels GPU_PYTHON=3.12.
WHEELS ?= build/gpu-wheels
gpu-wheels: ## download what test-gpu needs, to run it with no network
	rm -rf $(WHEELS) $(WHEELS).part
	$(PYTHON) -m pip download --quiet --only-binary :all: --dest $(WHEELS).part \
		$(if $(GPU_PYTHON),--python-version $(GPU_PYTHON)) --requirement tests/gpu/requirements.txt
	mv $(WHEELS).part $(WHEELS)

$(WHEELS):
	@$(MAKE) --no-print-directory gpu-wheels

test-gpu: | $(WHEELS) ## check and time the GPU path, in nine minutes and with no network
	$(PYTHON) tests/gpu/run.py $(WHEELS) $(DEVICE)
