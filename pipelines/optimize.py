"""The `optimize` command."""

from pipelines.config.command import command
from pipelines.config.compose import Config


def optimize(config: Config) -> None:
    """Learn an experience, select it on held-out rows, test it once, and freeze it.

    visual-o1 optimize data.path=rows.csv
    visual-o1 optimize data.path=more_rows.csv start=champion
    visual-o1 optimize task=ris data.path=refcoco+.jsonl
    visual-o1 optimize method=paper rounds=5 teacher=openai teacher.name=gpt-6.2-sol dry_run=true
    """
    from pipelines.jobs.optimization import Optimization

    Optimization(config).run(ending=True)


main = command("optimize", optimize)
if __name__ == "__main__":
    main()
