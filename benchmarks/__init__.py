"""What logging costs a training loop: evbus and its peers, side by side.

Run `python -m benchmarks` in a checkout, on Linux or macOS. Each module gives its part of the
method:

    contenders   the loggers, and how to add one
    inline       the tracker and the meter of the usual training script
    values       what they are given to log
    plan         how much each workload does
    workloads    who runs what, and how often
    timing       what is timed, and with which clock
    stalls       a disk or a sink that stops for a while
    torch_step   what logging adds to a real training step
    readback     the proof that every point arrived
    runner       fresh processes, interleaving and repeats
    results      medians and their spread
    targets      what evbus aims for
    document     the JSON
    report       the tables
    chart        the picture
    ranks        two DDP ranks
    display      progress and tables
    page         their copy in the docs

These are commands of their own, each run as `python -m benchmarks.NAME`:

    tensors      tensors in `log`, and `watch`
    gpu          a step on a GPU. `loops` has its training, and that of `ranks`.
    crowd        rank 0 of a large job
    scale        very long runs, and reading and resuming them
    listing      `evbus ls` on a thousand runs
    overlay      the report of fifty runs
    soak         killing and resuming a run. `store` serves its ranks, and those of `crowd`.
"""
