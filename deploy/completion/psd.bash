# bash completion for psd, from its --help.
complete -F _longopt psd
