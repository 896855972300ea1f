"""`make gpu-check`: tries marey on a real GPU, with torch.profiler and the GPU's timer as judges.

`workloads` run in processes of their own and only leave traces and facts. `cases` reads those
afterwards, and passes them to `comparisons`, which knows nothing of GPUs or processes.
"""
