# The tokenizer's own chat template, or the file that tokenizer.chat_template names.
jinja: null
