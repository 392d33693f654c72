defaults:
  - /student/hf@_here_
  - _self_

name: HuggingFaceTB/SmolVLM-256M-Instruct  # a name on the Hugging Face hub, or a folder
