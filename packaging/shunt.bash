# shellcheck shell=bash
# Completion for bash. Commands and options come from the program's own help.
_shunt() {
    local shunt=$1 word=$2 previous=$3 command=${COMP_WORDS[1]} words i

    [[ $word == = ]] && word=
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
    for ((i = 2; i < COMP_CWORD; i++)); do
        if [[ $command == run && ${COMP_WORDS[i]} == -- ]]; then
            if declare -F _command_offset >/dev/null; then
                _command_offset $((i + 1))
            elif ((i + 1 == COMP_CWORD)); then
                mapfile -t COMPREPLY < <(compgen -c -- "$word")
            fi
            return
        fi
    done

    if ((COMP_CWORD == 1)); then
        words="--help --version $("$shunt" --help | awk '/^  [a-z]/ { print $1 }')"
    elif [[ $word != -* ]]; then
        case $command:$previous in
        *:--profile) words='default latency efficient' ;;
        *:--paths) words='kernel local wire rdma' ;;
        *:--log-level) words='off error warn info debug' ;;
        stat:--view | stat:-v) words='basic extra full multicast netstat' ;;
        stat:--details | stat:-d) words='totals deltas' ;;
        run:* | config:* | bench:*) return ;;
        *) words=$("$shunt" metrics | sed -n 's/^shunt_off{pid="\([0-9]*\)".*/\1/p') ;;
        esac
    else
        words=$("$shunt" "$command" --help 2>/dev/null |
            sed -nE 's/^  (-., |    )(--[a-z_-]+).*/\2/p')
    fi
    mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -o default -F _shunt shunt
