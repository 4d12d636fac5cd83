"""GPT-2 with its MLP blocks and its head on a server, and only attention and the embeddings here.

Pass a prompt as the argument, or take the default.
"""

import sys

import torch
from huggingface_hub import hf_hub_download
from local_server import local_server
from transformers import AutoModelForCausalLM, AutoTokenizer

from fuseline import Client
from fuseline.torch import RemoteLinear

MODEL = "distilbert/distilgpt2"
PROMPT = "The quickest way to multiply two matrices is"
GREEDY = {"do_sample": False, "max_new_tokens": 32, "return_dict_in_generate": True, "output_logits": True}


@torch.inference_mode()
def main() -> int:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL)
    prompt = tokenizer(" ".join(sys.argv[1:]) or PROMPT, return_tensors="pt")
    original = model.generate(**prompt, **GREEDY, pad_token_id=tokenizer.eos_token_id)

    # The head is tied to the token embeddings, so the server takes it straight from the checkpoint.
    checkpoint = hf_hub_download(MODEL, "model.safetensors")
    with local_server(checkpoint, "--only", "transformer.wte") as server, Client(server.grpc) as client:
        model.lm_head = RemoteLinear(client, "transformer.wte")
        for number, block in enumerate(model.transformer.h):
            up, down, mlp = f"h.{number}.mlp.c_fc", f"h.{number}.mlp.c_proj", block.mlp
            # GPT-2 stores its matrices [in, out].
            client.put_layer(up, mlp.c_fc.weight.T, mlp.c_fc.bias, epilogue="gelu_tanh(y)")
            client.put_layer(down, mlp.c_proj.weight.T, mlp.c_proj.bias)
            block.mlp = RemoteLinear(client, [up, down])
        served = model.generate(**prompt, **GREEDY, pad_token_id=tokenizer.eos_token_id)

    print(tokenizer.decode(served.sequences[0]))
    if not torch.equal(served.sequences, original.sequences):
        print(f"\nThe original model gave other tokens:\n{tokenizer.decode(original.sequences[0])}")
        return 1
    remote = sum(isinstance(module, RemoteLinear) for module in model.modules())
    print(f"\nWith {remote} modules on the server, all {len(served.logits)} tokens are the original model's.")
    difference = (torch.cat(served.logits) - torch.cat(original.logits)).abs().max()
    print(f"Largest difference in a logit: {difference:.1e}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
