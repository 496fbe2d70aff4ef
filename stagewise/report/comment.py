"""Put the report in $REPORT into the pull request's one comment.

This is all that runs with a token that can write, so it needs the standard library alone.
"""

import json
import os
import sys
from itertools import count
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

PER_PAGE = 100


def call(method: str, path: str, body: object = None) -> Any:
    request = Request(
        f"{os.environ['GITHUB_API_URL']}/repos/{os.environ['GITHUB_REPOSITORY']}/issues/{path}",
        None if body is None else json.dumps(body).encode(),
        {
            "Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}",
            "Accept": "application/vnd.github+json",
            "Content-Type": "application/json",
        },
        method=method,
    )
    with urlopen(request, timeout=60) as response:
        return json.load(response)


def post(pull_request: str, report: str, marker: str) -> None:
    body = {"body": f"{marker}\n{report}"}
    for page in count(1):
        comments = call("GET", f"{pull_request}/comments?per_page={PER_PAGE}&page={page}")
        for comment in comments:
            # People who quote the report copy its marker too.
            if (comment["user"] or {}).get("type") == "Bot" and comment["body"].startswith(marker):
                call("PATCH", f"comments/{comment['id']}", body)
                return
        if len(comments) < PER_PAGE:
            call("POST", f"{pull_request}/comments", body)
            return


def main() -> None:
    marker = f"<!-- stagewise: {os.environ['GITHUB_WORKFLOW']} -->"  # one per project
    try:
        post(os.environ["PULL_REQUEST"], os.environ["REPORT"], marker)
    except HTTPError as error:
        if error.code != 403:
            sys.exit(f"error: GitHub refused the comment: {error}")
        print("::warning::This run may not comment; the report is in its summary.")


if __name__ == "__main__":
    main()
