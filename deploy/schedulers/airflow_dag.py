"""Runs nightly.sh with Airflow 3. Copy both files to the DAGs folder, and set the variables below."""

from __future__ import annotations

from datetime import datetime, timedelta
from pathlib import Path

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

# Exit code 75 (stopped), 4 (another driver) and a signal are worth another try, which resumes the night. Airflow
# retries every failure, so the others end the task as skipped, and the last task then fails the DAG run.
NIGHT = """
sh "$HERE/nightly.sh" "$DATE"
code=$?
case $code in 1 | 2 | 3) exit 99 ;; *) exit $code ;; esac
"""
VARIABLES = {
    # Airflow would take a value that ends in .sh for a template's name.
    "HERE": str(Path(__file__).parent),
    # The same on every try. HDFS refuses a colon in a name.
    "DATE": "{{ dag_run.run_after.strftime('%Y%m%dT%H%M%S') }}",
    "SOURCE": "{{ var.value.sparkdl_source }}",
    "LABEL": "{{ var.value.sparkdl_label }}",
    "FOLDER": "{{ var.value.sparkdl_folder }}",
    # Empty, to train on the Airflow worker itself.
    "SUBMIT": "{{ var.value.get('sparkdl_submit', 'submit --deploy-mode cluster --queue training') }}",
    "SETTINGS": "{{ var.value.get('sparkdl_settings', 'budget.time=2h') }}",
}

with DAG("sparkdl_nightly", schedule="0 2 * * *", start_date=datetime(2026, 1, 1), catchup=False, max_active_runs=1):
    night = BashOperator(
        task_id="night",
        bash_command=NIGHT,
        env=VARIABLES,
        append_env=True,
        skip_on_exit_code=99,
        retries=5,
        retry_delay=timedelta(seconds=30),
    )
    verify = BashOperator(
        task_id="verify",
        bash_command="""sparkdl-sync status "$FOLDER/runs/$DATE" --json | grep '"state": "succeeded"' """,
        env=VARIABLES,
        append_env=True,
        trigger_rule="all_done",
    )
    night >> verify
