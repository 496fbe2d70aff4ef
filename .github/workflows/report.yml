# Compares a pull request's metrics with its base. It fails if the model is worse, or no better than
# its baseline, or if the metrics are stale, missing or corrupt. The label `accept-loss` accepts a
# loss that is meant, and `new-test-data` a change of test data.
name: "Metrics"
# An edited title or text, and any label but those in this list, only repeat the last verdict.
run-name: >-
  ${{ (github.event.label && !contains(fromJSON('["accept-loss", "new-test-data"]'), github.event.label.name)
  || github.event.action == 'edited' && !github.event.changes.base)
  && 'Repeat the verdict' || format('Check {0} against {1}', github.head_ref, github.base_ref) }}
on:
  pull_request:
    types: [opened, reopened, synchronize, edited, labeled, unlabeled]
permissions: {}

# A new commit or base cancels the run in progress. Any other event waits for it.
concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number }}
  cancel-in-progress: ${{ github.event.action == 'synchronize' || github.event.changes.base != null }}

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
      actions: read
    outputs:
      report: ${{ steps.report.outputs.report }}
      outcome: ${{ steps.report.outcome }}
      page: ${{ steps.page.outputs.artifact-url }}
      repeated: ${{ steps.earlier.outputs.verdict }}
    steps:
      # This job is never skipped, as GitHub would count that as a pass.
      - name: Look for a verdict to repeat
        id: earlier
        continue-on-error: true  # without one, the check runs
        env:
          GITHUB_TOKEN: ${{ github.token }}
        working-directory: ${{ runner.temp }}
        shell: python3 {0}
        run: |
          import json
          from os import environ as env
          from urllib.request import Request, urlopen

          def get(path):
              url = f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/actions/{path}"
              headers = {"Authorization": f"Bearer {env['GITHUB_TOKEN']}"}
              return json.load(urlopen(Request(url, headers=headers), timeout=60))

          def repeats(run):
              return run["display_title"] == "Repeat the verdict" and run["run_attempt"] == 1

          this = get(f"runs/{env['GITHUB_RUN_ID']}")
          if repeats(this):
              runs = get(f"workflows/{this['workflow_id']}/runs?head_sha={this['head_sha']}&per_page=100")
              checks = [run["id"] for run in runs["workflow_runs"] if not repeats(run)]
              for job in get(f"runs/{max(checks)}/jobs")["jobs"] if checks else []:
                  if job["name"] == env["GITHUB_JOB"] and job["conclusion"] in ("success", "failure"):
                      print(f"::notice::This repeats the {job['conclusion']} of {job['html_url']}")
                      with open(env["GITHUB_OUTPUT"], "a") as output:
                          print(f"verdict={job['conclusion']}", file=output)
      - name: Repeat a failure
        if: steps.earlier.outputs.verdict == 'failure'
        working-directory: ${{ runner.temp }}
        run: exit 1
      - uses: actions/checkout@v5
        if: ${{ !steps.earlier.outputs.verdict }}
        with:
          ref: ${{ github.event.pull_request.head.sha }}  # what made the metrics, not a merge
          fetch-depth: 50
      - uses: actions/setup-python@v6
        if: ${{ !steps.earlier.outputs.verdict }}
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: "**/${{ env.PINS }}"
      - name: Install
        if: ${{ !steps.earlier.outputs.verdict }}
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
        if: ${{ !steps.earlier.outputs.verdict }}
        env:
          ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'new-test-data') }}
          LOSS_ACCEPTED: ${{ contains(github.event.pull_request.labels.*.name, 'accept-loss') }}
        run: |
          flags=(--base "$GITHUB_BASE_REF" --html "$RUNNER_TEMP/report.html")
          if [ "$REPRODUCE" = true ]; then flags+=(--reproduce); fi
          if [ "$ACCEPTED" = true ]; then flags+=(--accept-new-test-data); fi
          if [ "$LOSS_ACCEPTED" = true ]; then flags+=(--accept-loss); fi
          python -m stages.report.pull_request "${flags[@]}"
      - uses: actions/upload-artifact@v6
        if: ${{ !cancelled() && steps.report.outputs.report }}
        id: page
        continue-on-error: true  # as on Enterprise Server, or with full storage
        with:
          name: report
          path: ${{ runner.temp }}/report.html

  # A job of its own, so that no dependency or stage runs beside a token that can write. It needs
  # no file of the pull request, so whatever stopped the report cannot keep an old comment in place.
  # A pull request from a fork skips it, and has the report in the summary.
  comment:
    needs: report
    if: >-
      always() && !needs.report.outputs.repeated && github.event.pull_request.state == 'open'
      && github.event.pull_request.head.repo.full_name == github.repository
    runs-on: ubuntu-latest
    permissions:
      pull-requests: write
    timeout-minutes: 5
    steps:
      - name: Comment
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PULL_REQUEST: ${{ github.event.pull_request.number }}
          HEAD: ${{ github.event.pull_request.head.sha }}
          BASE: ${{ github.event.pull_request.base.sha }}
          RESULT: ${{ needs.report.result }}
          # A report counts only if the job ended as the report did.
          REPORT: ${{ needs.report.result == needs.report.outputs.outcome && needs.report.outputs.report || '' }}
          PAGE: ${{ needs.report.outputs.page }}
        working-directory: ${{ runner.temp }}
        shell: python3 {0}
        run: |
          import itertools, json, re
          from os import environ as env
          from urllib.error import HTTPError
          from urllib.request import Request, urlopen

          def call(method, path, **body):
              url = f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/issues/{path}"
              headers = {"Authorization": f"Bearer {env['GITHUB_TOKEN']}", "Content-Type": "application/json"}
              data = json.dumps(body).encode() if body else None
              return json.load(urlopen(Request(url, data, headers, method=method), timeout=60))

          def earlier_comment():
              for page in itertools.count(1):
                  comments = call("GET", f"{thread}?per_page=100&page={page}")
                  for comment in comments:  # people who quote the report copy its marker too
                      if (comment["user"] or {}).get("type") == "Bot" and comment["body"].startswith(marker):
                          return comment
                  if len(comments) < 100:
                      return None

          thread, run = f"{env['PULL_REQUEST']}/comments", int(env["GITHUB_RUN_ID"])
          marker = f"<!-- stagewise: {env['GITHUB_WORKFLOW']} -->"  # one for each project
          report = env["REPORT"] or (
              f"### No report\n\nThe check of commit {env['HEAD']} against {env['BASE']} ended without one "
              f"({env['RESULT']}). The log says why.\n"
          )
          links = f"[Log]({env['GITHUB_SERVER_URL']}/{env['GITHUB_REPOSITORY']}/actions/runs/{run})"
          if env["REPORT"] and env["PAGE"]:
              links += f" | [Curves and pictures]({env['PAGE']})"
          body = f"{marker}\n<!-- run {run} -->\n{report}\n{links}"
          try:
              comment = earlier_comment()
              writer = comment and re.search(r"<!-- run (\d+) -->", comment["body"])
              if not comment:
                  call("POST", thread, body=body)
              elif writer and int(writer[1]) > run:
                  print("A newer run wrote the comment, so it stays.")
              else:
                  call("PATCH", f"comments/{comment['id']}", body=body)
          except HTTPError as error:
              if error.code != 403:
                  raise SystemExit(f"error: GitHub refused the comment: {error}")
              print("::warning::This run may not comment; the report is in its summary.")
