# The prompt of Stanford Alpaca (Taori et al., 2023). A system message takes the place of its opening lines.
add_bos: true
jinja: |-
  {%- if messages[0]['role'] != 'system' -%}
    {{ 'Below is an instruction that describes a task' }}
    {%- if 'input' in messages[0] %}{{ ', paired with an input that provides further context' }}{% endif -%}
    {{ '. Write a response that appropriately completes the request.\n\n' }}
  {%- endif -%}
  {%- for message in messages -%}
    {%- if not loop.first and messages[loop.index0 - 1]['role'] == 'assistant' %}{{ '\n\n' }}{% endif -%}
    {%- if message['role'] == 'system' -%}
      {{ message['content'] + '\n\n' }}
    {%- elif message['role'] == 'assistant' -%}
      {{ '### Response:\n' + message['content'] + eos_token }}
    {%- elif 'input' in message -%}
      {{ '### Instruction:\n' + message['instruction'] + '\n\n### Input:\n' + message['input'] + '\n\n' }}
    {%- elif message['role'] == 'user' -%}
      {{ '### Instruction:\n' + message['content'] + '\n\n' }}
    {%- endif -%}
  {%- endfor -%}
  {%- if add_generation_prompt %}{{ '### Response:\n' }}{% endif -%}
