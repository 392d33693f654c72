"""The `evaluate` command."""

import sys

from pipelines.config.command import command
from pipelines.config.compose import Config

REGRESSED = 3


def evaluate(config: Config) -> None:
    """Score and compare strategies, experiences, adapters or files of predictions, all on the same rows.

    visual-o1 evaluate strategies=[direct,cot,instantial] experience=experience.json data.path=rows.csv
    visual-o1 evaluate experience=[champion,edited.yaml] data.path=rows.csv
    visual-o1 evaluate experience=experience.json baseline=last_week data.path=rows.csv   # exits with 3 on a regression
    visual-o1 evaluate strategies=[direct] adapter=run/adapter data.path=rows.csv
    visual-o1 evaluate experiment=budgets data.path=rows.csv
    visual-o1 evaluate predictions=answers.jsonl data.path=rows.csv
    """
    from pipelines.jobs.evaluation import Evaluation
    from pipelines.report.ending import show_evaluation

    result = Evaluation(config).run()
    if result.summary:
        show_evaluation(result.summary, result.output_dir)
    if result.summary.get("regression", {}).get("regressed"):
        sys.exit(REGRESSED)


main = command("evaluate", evaluate)
if __name__ == "__main__":
    main()
