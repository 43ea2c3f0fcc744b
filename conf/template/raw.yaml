# The prompt, then the answer and the end token, with nothing between them.
add_bos: true
continue_instruction: ""
jinja: |-
  {%- for message in messages -%}
    {{ message['content'] }}
    {%- if message['role'] == 'system' %}{{ '\n\n' }}{% elif message['role'] == 'assistant' %}{{ eos_token }}{% endif -%}
  {%- endfor -%}
