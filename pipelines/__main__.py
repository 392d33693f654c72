"""`visual-o1 NAME`, which is `python -m pipelines.NAME`."""

import sys
from importlib import import_module

COMMANDS = {
    "optimize": "learn, select and freeze an experience",
    "evaluate": "compare strategies, an experience, adapters or a file of predictions",
    "finetune": "train a LoRA adapter, as a baseline",
    "screen": "find and type the ambiguous instructions in a data set",
    "serve": "apply an experience to an application's requests, as an OpenAI-compatible server",
    "export": "write out a run's frozen experience",
    "ask": "put one image and one instruction through an experience",
    "preview": "print the rows as they were read",
}


def main() -> None:
    name = sys.argv[1] if len(sys.argv) > 1 else "--help"
    commands = "\n".join(f"  {command:10} {job}" for command, job in COMMANDS.items())
    usage = f"usage: visual-o1 COMMAND [key=value ...] [--help]\n\n{commands}"
    if name in ("-h", "--help"):
        print(usage)
    elif name in COMMANDS:
        import_module(f"pipelines.{name}").main(sys.argv[2:])
    else:
        sys.exit(f"error: there is no command {name!r}.\n{usage}")


if __name__ == "__main__":
    main()
