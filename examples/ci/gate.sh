#!/usr/bin/env bash
# Fails a CI job when the experience does worse than in the run that was last accepted.
#
#     examples/ci/gate.sh experience=experience.json data.path=rows.csv student=openai student.name=NAME
#
# The first run writes the folder `baseline`. Commit it, or keep it as an artifact, and delete it to accept a change.
# The exit status is 3 on a regression, and 1 if the run itself failed. The report is in `gate`.
set -euo pipefail

if [ -e baseline/summary.json ]; then
    rm -rf gate
    visual-o1 evaluate "$@" output_dir=gate baseline=baseline
else
    visual-o1 evaluate "$@" output_dir=baseline
fi
