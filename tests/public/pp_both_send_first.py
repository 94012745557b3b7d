"""As in an interleaved pipeline with deferred receives: each of two ranks sends before it receives the other's send."""
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank = dist.get_rank()
# Rank 0 holds stages 0 and 2, and rank 1 stages 1 and 3. Sends block, as they do in the order of a GPU's stream.
one_at_a_time = [["send", "recv", "send"] * 2, ["recv", "send", "recv"] * 2]
interleaved = [["send", "send", "recv", "recv", "send", "send"], ["recv", "send", "recv", "send", "recv", "recv"]]
layer, activation = torch.nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
for step in range(100000):
    if step == 10:
        print("READY", flush=True)
    for action in (one_at_a_time if step < 10 else interleaved)[rank]:
        if action == "send":
            dist.send(layer(activation), 1 - rank)  # bug
        else:
            dist.recv(activation, 1 - rank)
