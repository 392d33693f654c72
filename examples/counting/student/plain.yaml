_target_: counting.Plain
name: HuggingFaceTB/SmolVLM-256M-Instruct
