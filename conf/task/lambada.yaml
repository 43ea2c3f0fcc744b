# LAMBADA (Paperno et al., 2016) in OpenAI's version, as lm-eval's `lambada_openai`.
repo: EleutherAI/lambada_openai
name: default
split: test
mode: raw
score: likelihood
prompt: "{{ text.split(' ')[:-1] | join(' ') }}"
answer: "{{ text.split(' ')[-1] }}"
answer_prefix: " "
