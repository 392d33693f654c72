_target_: evaluate.models.LocalModel
name: null  # a name on the Hugging Face hub, or a folder
revision: null  # a branch, tag or commit on the hub
precision: auto  # auto, int8 (on a CPU), bfloat16, float16 or float32
device: auto  # auto, cpu, mps, cuda or cuda:N
image_size: null  # larger images are scaled down to this longer side, in pixels; by default the model's own size, or else 1024
image_splitting: false  # cut images into tiles, if the model supports that; small print needs it
thinking: false  # let a reasoning model think before it answers
reasoning_tokens: 2048  # with thinking=true, the most tokens that it may think for
memory_gb: null  # the memory for the key-value cache; by default 1.5, or half of the free memory on a CUDA device
replicas: null  # the number of copies of the model; by default one, or for the student one on each free GPU
