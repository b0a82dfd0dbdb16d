"""Lists the commands by task, as `rocmtune --help` prints them."""

import click

TASKS: dict[str, dict[str, str]] = {
    "Make a server faster": {
        "init": "Write a run file from the command that starts your server.",
        "optimize": "Tune its settings and kernels, and prove each gain.",
        "verify": "Test changes of your own, and keep those that gain.",
        "bench": "Measure a server that is already running.",
        "knobs": "List the server settings that rocmtune knows.",
    },
    "Find where the time goes, and tune it": {
        "profile": "Record a trace of a server or of a Python program.",
        "queue": "Rank a trace's kernels by the time that tuning could save.",
        "shapes": "List what would be tuned for a trace, a model or a CSV.",
        "tune": "Tune kernels, or only the settings of a server.",
        "configs": "Merge, check, compare and query AITER's tuned tables.",
    },
    "See and use the results": {
        "status": "Show how far a session is, and what it has gained.",
        "export": "Write the winners as CSV, tuned tables or a launch script.",
        "report": "Write a session's report as HTML and as Markdown.",
        "compare": "Compare two sessions, such as before and after an upgrade.",
        "import": "Add results of `vllm bench serve` to a server's session.",
        "share": "Let other users watch and export a session.",
        "unshare": "Make a session private again.",
    },
    "Steer a session": {
        "pause": "Pause a session, one of its targets or a trial.",
        "resume": "Carry on with what was paused or stopped.",
        "stop": "Stop a session, and keep all that it has measured.",
        "prune": "Drop a trial, a target, or a region such as block_m=16.",
        "unprune": "Bring back what was pruned.",
        "pin": "Export a trial in place of the winner, or tune a target first.",
        "unpin": "Take the pin off a trial or a target.",
        "undo": "Take back the last pause, resume, prune or pin.",
        "retry": "Run a failed trial again.",
        "try": "Try a server's trial again with some settings changed.",
        "skip": "Leave out a phase of `optimize`, or end the current one.",
        "redo": "Run a phase of `optimize` again, and those after it.",
    },
    "Predict how a model will serve": {
        "plan": "Rank the ways to spread a model over GPUs, without a GPU.",
        "estimate": "Add predicted results to a CSV of serving settings.",
        "ceiling": "Show the most tokens per second that the hardware allows.",
        "collect": "Time a model's kernels here, to improve the predictions.",
        "perfdb": "Manage the measurements that the predictions rest on.",
        "calibrate": "Fit the predictions' built-in corrections again.",
    },
    "Check this machine and rocmtune": {
        "doctor": "Show what can be tuned here, and why the rest cannot.",
        "probe": "Measure an idle GPU's matrix throughput and bandwidth.",
        "settings": "List what --set can change, with the defaults.",
        "notify": "Send a test notification.",
        "replay": "Run the search over recorded kernel times, without a GPU.",
    },
}


class GroupByTask(click.Group):
    """This group's help lists its commands under the headings of `TASKS`."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, summaries in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), text) for name, text in summaries.items()])
