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
    results      medians, spread and confidence intervals
    targets      what evbus aims for
    document     the JSON
    report       the tables
    chart        the picture
    ranks        two DDP ranks
    display      progress, and tables on a terminal and in Markdown

`python -m benchmarks.soak` kills and resumes a run, `python -m benchmarks.scale` checks very long
ones, and `python -m benchmarks.gpu` measures a GPU. `loops` has the training of `gpu` and `ranks`.
"""
