#!/bin/bash
# install.sh BUILD PREFIX [OPTION...]: installs a finished build, under DESTDIR if that is set.
set -euo pipefail

# After `sudo make install` this is root's, and CMake fails if it cannot write it.
rm -f "$1/install_manifest.txt"
# zsh and sh leave the tilde in `make install PREFIX=~/.local`.
cmake --install "$1" --prefix "${2/#\~\//"$HOME"/}" "${@:3}"
