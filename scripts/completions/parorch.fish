# parorch names the candidates, with ":files" where a path may stand too.
function __parorch_complete
    set -l words (commandline -opc)
    set -l word (commandline -ct)
    for candidate in ($words[1] --complete $words[2..] "$word" 2>/dev/null)
        if test "$candidate" = :files
            __fish_complete_path "$word"
        else
            echo $candidate
        end
    end
end
complete -c parorch -f -a '(__parorch_complete)'
