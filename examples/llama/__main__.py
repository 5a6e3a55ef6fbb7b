"""Generates text with SmolLM2, fine-tunes it with LoRA, or checks it against the transformers library."""

import argparse

import xtensor as xt

from ..language.commands import at_least, check, execute, make_parser, write
from ..language.finetune import train
from . import pretrained
from .model import LoRA

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def run(args: argparse.Namespace) -> None:
    model, tokenizer = pretrained.load(args.model)
    print(f"{args.model}: {sum(x.size for x in xt.tree.leaves(model)):,} parameters on {xt.devices()[0]}")
    if args.command == "generate":
        args.prompt = CHAT.format(args.prompt) if args.chat else args.prompt
        write(args, model, tokenizer)
    elif args.command == "check":
        check(args, model, tokenizer, pretrained.save)
    else:
        frozen = xt.nn.cast(model, xt.bfloat16) if args.bfloat16 else model
        train(args, LoRA(model.config, args.rank, xt.random.key(args.seed)), tokenizer, frozen).merge_into(model)
        pretrained.save(args.out, model, tokenizer)
        print(f"wrote {args.out}")


def main(argv: list[str] | None = None) -> None:
    parser, commands = make_parser("llama", __doc__, "HuggingFaceTB/SmolLM2-135M-Instruct")
    commands["generate"].add_argument("--chat", action="store_true", help="answer the prompt, and do not continue it")
    commands["generate"].set_defaults(top_p=0.9)
    commands["finetune"].add_argument("--rank", type=at_least(1), default=8, help="of the changes to each matrix")
    commands["finetune"].set_defaults(learning_rate=1e-3)
    execute(run, parser.parse_args(argv))


if __name__ == "__main__":
    main()
