"""`rwrl_dataset` records a dataset as a build step."""

# The command writes the published layout, four folders deep. The target is the innermost one.
_SCRIPT = """
set -euo pipefail
recorder=$1 folder=$2
"$recorder" record "$folder/.root" "${@:3}" | sed '$d'  # The last line is a path in the sandbox.
mv "$folder"/.root/*/*/*/*/* "$folder"
rm -r "$folder/.root"
"""

def _record_impl(ctx):
    folder = ctx.actions.declare_directory(ctx.label.name)

    # Values are arguments of the script, never part of it, so any text arrives as it is.
    options = ["--%s=%s" % item for item in ctx.attr.options.items()]
    ctx.actions.run_shell(
        command = _SCRIPT,
        arguments = [ctx.executable.recorder.path, folder.path] + options,
        tools = [ctx.executable.recorder],
        outputs = [folder],
        mnemonic = "RwrlRecord",
        progress_message = "Recording %{label}",
        use_default_shell_env = True,  # PATH leads to Python and its packages.
    )
    return [DefaultInfo(files = depset([folder]), runfiles = ctx.runfiles([folder]))]

_record = rule(
    implementation = _record_impl,
    attrs = {
        "options": attr.string_dict(),
        "recorder": attr.label(executable = True, cfg = "exec", mandatory = True),
    },
)

def rwrl_dataset(
        name,
        domain,
        task,
        combined_challenge = None,
        policy = None,
        deps = [],
        episodes = None,
        num_shards = None,
        seed = None,
        noise = None,
        time_limit = None,
        settings = None,
        **kwargs):
    """Runs `rwrl-data record` into the folder NAME. What is left out has the command's default.

    Args:
      name: The target, and the folder that holds the shards.
      domain: Such as "cartpole".
      task: Such as "swingup".
      combined_challenge: "none", "easy", "medium" or "hard".
      policy: "random", "swingup" or "MODULE:FUNCTION".
      deps: The py_library targets that hold the policy's module and its files.
      episodes: How many to record.
      num_shards: How many files to write.
      seed: The job's seed.
      noise: The standard deviation of the action noise.
      time_limit: An episode's length in seconds.
      settings: A dict of further keywords for `rd.environment`.
      **kwargs: Bazel's common attributes, such as visibility and tags.
    """
    recorder = Label("//:rwrl-data")
    if deps:
        recorder, main = name + "_recorder", Label("//:rwrl_data/__main__.py")
        native.py_binary(
            name = recorder,
            srcs = [main],
            main = main,
            deps = deps + [Label("//:rwrl_data")],
            tags = ["manual"],
            testonly = kwargs.get("testonly"),
            visibility = ["//visibility:private"],
        )
    options = {
        "combined-challenge": combined_challenge,
        "domain": domain,
        "episodes": episodes,
        "noise": noise,
        "num-shards": num_shards,
        "policy": policy,
        "seed": seed,
        "settings": json.encode(settings) if settings else None,
        "task": task,
        "time-limit": time_limit,
    }
    _record(
        name = name,
        options = {flag: str(value) for flag, value in options.items() if value != None},
        recorder = recorder,
        **kwargs
    )
