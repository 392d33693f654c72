_target_: evaluate.models.LocalModel
name: null
revision: null
precision: auto
device: auto
image_splitting: false
memory_gb: null
replicas: null
