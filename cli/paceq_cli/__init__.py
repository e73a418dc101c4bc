"""The `paceq` command. Start at `main.py`, which finds each subcommand in `commands/`.

`readers/` turns input into items, `writers/` writes outcomes, `render/` draws what an inspection found, and
`builtin_jobs/` holds the jobs behind `--http` and `--exec`.

Start-up time matters, and `paceq --help` loads every command. So a module imports what is slow to load inside the
function that needs it.
"""
