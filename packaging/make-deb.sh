#!/bin/bash
# make-deb.sh BUILD FOLDER: packs a finished build as FOLDER/shunt_VERSION_ARCHITECTURE.deb.
set -euo pipefail
umask 022
build=$(realpath "$1")
folder=$(realpath "$2")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/shunt

DESTDIR=$root "$(dirname "$0")/install.sh" "$build" /usr --strip >/dev/null
cd "$root"
mv usr/share/zsh/site-functions usr/share/zsh/vendor-completions
mv usr/share/doc/shunt/LICENSE usr/share/doc/shunt/copyright
mv usr/share/doc/shunt/CHANGELOG.md usr/share/doc/shunt/changelog
gzip -9n usr/share/man/man?/* usr/share/doc/shunt/changelog
mkdir DEBIAN
find usr -type f -print0 | sort -z | xargs -0 md5sum >DEBIAN/md5sums

# What only the helpers of wire and rdma need is recommended, so `local` installs without it.
library=$(find "$root/usr" -name libshunt.so)
mapfile -t helpers < <(find "$(dirname "$library")" -type f ! -name libshunt.so)
printf 'Source: shunt\n\nPackage: shunt\nArchitecture: any\n' >"$work/debian/control"
needs=$(cd "$work" && dpkg-shlibdeps -O --warnings=0 -dDepends "$root/usr/bin/shunt" "$library" \
    -dRecommends "${helpers[@]}" |
    sed 's/^shlibs:\([A-Za-z]*\)=/\1: /; /^Recommends/s/$/, librdmacm1, ibverbs-providers/')

cat >DEBIAN/control <<END
Package: shunt
Version: $(usr/bin/shunt --version | cut -d' ' -f2)
Architecture: $(dpkg --print-architecture)
Maintainer: ${DEBFULLNAME:-The Shunt project} <${DEBEMAIL:-root@localhost}>
Installed-Size: $(du -sk usr | cut -f1)
$needs
Section: net
Priority: optional
Description: socket accelerator for unmodified programs
 "shunt run -- PROGRAM" gives a program faster TCP, UDP and multicast, with
 the same results as the kernel's. Between programs on one host it needs no
 privileges, daemon or configuration.
END
dpkg-deb --root-owner-group --build "$root" "$folder"
