#!/bin/sh
# One night's job: nightly.sh DATE. Repeating it with the same date resumes it, or does nothing if it is done.
#   SOURCE  a table's files, which grow       LABEL   its column to predict
#   FOLDER  where the data and the runs go    SUBMIT  such as "submit --queue training"; empty for this machine
set -eu
sparkdl-sync ${SUBMIT:-} prepare "$SOURCE" "$FOLDER/data" --update --label "$LABEL"
sparkdl-sync ${SUBMIT:-} train tabular --data "$FOLDER/data" --run "$FOLDER/runs/$1" ${SETTINGS:-} \
  "init_from=latest:$FOLDER/runs" "require.no_worse_than=latest:$FOLDER/runs"
sparkdl-sync clean "$FOLDER" --keep 3
