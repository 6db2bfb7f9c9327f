# A GitHub Actions workflow for a repository that keeps recipe.yaml at its top. Copy it to .github/workflows/,
# and set the repository variable VARPREP_URL to varprep's git URL, with a commit after an @.
name: dataset
on: [push, pull_request]

jobs:
  build:
    runs-on: ubuntu-latest
    env:
      VARPREP_CACHE: ${{ github.workspace }}/.varprep-cache
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache@v4
        with:
          path: .varprep-cache
          key: varprep-${{ github.sha }}
          restore-keys: varprep-
      - run: pipx install "git+${{ vars.VARPREP_URL }}"
      - run: varprep run recipe.yaml -o dataset
      - run: varprep verify dataset --seq-len 1024 --batch-size 2 --world-size 8 --min-fill 0.8 --max-dropped 0.01
      - run: varprep report dataset -o report.html
      - uses: actions/upload-artifact@v4
        with:
          name: report
          path: report.html
