# Compares a pull request's metrics with its base. It fails if the model is clearly worse, or if the
# metrics are stale, missing or corrupt. The label `new-test-data` accepts a change of test data.
name: "Metrics"
on:
  pull_request:
    types: [opened, reopened, synchronize, labeled, unlabeled]
permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # With "true", both sides are also run here, which needs their data and takes their time.
  REPRODUCE: "true"
  PINS: constraints.txt
  TORCH: cpu
  DVC_NO_ANALYTICS: "1"

defaults:
  run:
    working-directory: "."

jobs:
  report:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    permissions:
      contents: read
    outputs:
      report: ${{ steps.report.outputs.report }}
    steps:
      - uses: actions/checkout@v5
        with:
          ref: ${{ github.event.pull_request.head.sha }}  # what made the metrics, not a merge
          fetch-depth: 50
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: "**/${{ env.PINS }}"
      - name: Install
        run: |
          if [ "$REPRODUCE" = true ]; then
            make setup
            echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
          else
            sed -n '/^[./a-z]*stagewise/p' "$PINS" > "$RUNNER_TEMP/library.txt"
            sed -n '/^[[:alnum:]._-]*==/p' "$PINS" > "$RUNNER_TEMP/versions.txt"
            python -m pip install --quiet --no-deps --requirement "$RUNNER_TEMP/library.txt"
            python -m pip install --quiet --constraint "$RUNNER_TEMP/versions.txt" \
              markdown-it-py matplotlib numpy packaging pathspec pydantic ruamel.yaml scipy tqdm
          fi
      - name: Report
        id: report
        env:
          ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'new-test-data') }}
        run: |
          flags=(--base "$GITHUB_BASE_REF" --html "$RUNNER_TEMP/report.html")
          if [ "$REPRODUCE" = true ]; then flags+=(--reproduce); fi
          if [ "$ACCEPTED" = true ]; then flags+=(--accept-new-test-data); fi
          python -m stages.report.pull_request "${flags[@]}"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.report.outputs.report }}
        with:
          name: report
          path: ${{ runner.temp }}/report.html

  # A job of its own, so that no dependency or stage runs beside a token that can write.
  # A pull request from a fork skips it, and has the report in the summary.
  comment:
    needs: report
    if: >-
      !cancelled() && needs.report.outputs.report
      && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    permissions:
      contents: read
      pull-requests: write
    timeout-minutes: 5
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install the library alone
        run: |
          sed -n '/^[./a-z]*stagewise/p' "$PINS" > "$RUNNER_TEMP/library.txt"
          python3 -m pip install --quiet --no-deps --target "$RUNNER_TEMP/library" \
            --requirement "$RUNNER_TEMP/library.txt"
      - name: Comment
        run: PYTHONPATH="$RUNNER_TEMP/library" python3 -m stagewise.report.comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.number }}
          REPORT: ${{ needs.report.outputs.report }}
