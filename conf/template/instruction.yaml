# "Instruction:", an optional "Input:", then "Response:" and the end token.
add_bos: true
jinja: |-
  {%- for message in messages -%}
    {%- if not loop.first and messages[loop.index0 - 1]['role'] == 'assistant' %}{{ '\n\n' }}{% endif -%}
    {%- if message['role'] == 'system' -%}
      {{ message['content'] + '\n\n' }}
    {%- elif message['role'] == 'assistant' -%}
      {{ 'Response:\n' + message['content'] + eos_token }}
    {%- elif 'input' in message -%}
      {{ 'Instruction:\n' + message['instruction'] + '\n\nInput:\n' + message['input'] + '\n\n' }}
    {%- elif message['role'] == 'user' -%}
      {{ 'Instruction:\n' + message['content'] + '\n\n' }}
    {%- endif -%}
  {%- endfor -%}
  {%- if add_generation_prompt %}{{ 'Response:\n' }}{% endif -%}
