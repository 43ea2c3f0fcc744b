# A generator of your own, on the character tokenizer. Copy both files of this folder into a workspace, then `dvc repro`.

tokenizer: {char: true}
template: raw

tasks:
  puzzles:
    synthetic: {n: 60, families: [sort, reverse], templates: [terse]}
    mode: raw

models:
  swapper:
    tokenizer: {char: true}
    generator: {_target_: swapper.Swapper, max_swaps: 4}
