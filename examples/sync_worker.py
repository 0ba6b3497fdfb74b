"""Keep a live model at the newest weights of sync_trainer.py. Start, kill and restart any number of these at any time.

python examples/sync_worker.py
"""

import charlm
import torch

import p2pd

args = charlm.arguments(__doc__)
model = charlm.new_model(args).bfloat16()
sample = torch.tensor([list(b"The return statement leaves the current function call")], device=args.device)
version = 0
with p2pd.connect() as daemon, torch.no_grad():
    while True:
        try:
            version = daemon.fetch("charlm", newer_than=version, out=model).version
        except p2pd.LostError as error:  # its only holder has restarted
            print(error, flush=True)
            version = error.version
            continue
        except p2pd.AbortedError as error:  # the model is half filled, and must not serve
            print(error, flush=True)
            continue
        checksum = charlm.checksum(model.state_dict().values())
        print(f"serving version {version}, checksum {checksum}, loss {model(sample):.2f}", flush=True)
