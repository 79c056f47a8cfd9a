# bash completion for psctl, which works out the candidates itself.
_psctl() {
    local cur words cword word
    # shellcheck disable=SC2034
    local prev
    _init_completion -n := || return
    COMPREPLY=()
    while IFS= read -r word; do
        [[ $word == "$cur"* ]] && COMPREPLY+=("$(printf %q "$word")")
    done < <("$1" --complete "${words[@]:1:cword-1}" "$cur" 2>/dev/null)
    return 0
}
complete -o default -F _psctl psctl
