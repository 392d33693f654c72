_target_: evaluate.models.LocalModel
name: null  # a name on the Hugging Face hub, or a folder
revision: null  # a branch, tag or commit on the hub
precision: auto  # auto, int8 (on a CPU), bfloat16, float16 or float32
device: auto  # auto, cpu, mps, cuda or cuda:N
image_size: null  # the longer side that a larger image is scaled down to; by default 1024, unless the model has its own
image_splitting: false  # cut an image into tiles, where the model can; small print needs it
thinking: false  # let a model that can think do so before it answers
reasoning_tokens: 2048  # with thinking, the most tokens that it may think for
memory_gb: null  # room for keys and values; by default 1.5, or half of what is free on a CUDA device
replicas: null  # copies of the model; by default one, or for the student one on each free GPU
