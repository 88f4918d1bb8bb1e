# Sourced: points POSTGRES_BIN at PostgreSQL's programs. A machine without them gets a private copy, which needs no root
# and starts no service. POSTGRES_FROM=conda or debian asks for such a copy in any case.

unpack_debian_postgres() {
    local place=$1 package archive program
    local apt=(-qq -o "Dir::State::Lists=$place/lists" -o "Dir::Cache=$place/cache" -o Debug::NoLocking=1)
    mkdir -p "$place/lists/partial" "$place/cache/archives/partial"
    apt-get "${apt[@]}" update
    package=$(apt-cache "${apt[@]:1}" depends postgresql | grep -om1 'postgresql-[0-9][0-9]*')
    apt-get "${apt[@]}" install --yes --download-only --reinstall --no-install-recommends "$package"
    for archive in "$place"/cache/archives/*.deb; do
        dpkg-deb --extract "$archive" "$place"
    done
    rm -r "$place/lists" "$place/cache"
    # They find the libraries that the machine lacks through a wrapper.
    mkdir -p "$place/bin"
    for program in initdb postgres; do
        printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$(echo "$place"/usr/lib/*-linux-gnu*)" \
            "$place/usr/lib/postgresql/${package#*-}/bin/$program" >"$place/bin/$program"
        chmod +x "$place/bin/$program"
    done
}

find_postgres() {
    local found conda place
    if [ -z "${POSTGRES_FROM:-}" ]; then
        for found in "$(command -v initdb)" /usr/lib/postgresql/*/bin/initdb; do
            if [ -x "$found" ] && [ -x "${found%/*}/postgres" ]; then
                POSTGRES_BIN=${found%/*}
                return
            fi
        done
    fi
    conda=$(command -v micromamba || command -v mamba || command -v conda || true)
    # Not in the checkout: under root the server runs as `nobody`, who may not be let in there.
    place=${TMPDIR:-/tmp}/hybridrl-postgres-$UID${POSTGRES_FROM:+-$POSTGRES_FROM}
    mkdir -p -m 755 "$place"
    if [ -L "$place" ] || [ ! -O "$place" ]; then
        echo "$place belongs to someone else. Set TMPDIR to another folder." >&2
        return 1
    fi
    POSTGRES_BIN=$place/files/bin
    [ ! -e "$place/installed" ] || return 0
    echo "Installing PostgreSQL into $place." >&2
    rm -rf "$place/files"
    umask 022
    if [ -n "$conda" ] && [ "${POSTGRES_FROM:-conda}" = conda ]; then
        "$conda" create --quiet --yes --prefix "$place/files" --override-channels --channel conda-forge postgresql >&2
    elif command -v apt-get >/dev/null && [ "${POSTGRES_FROM:-debian}" = debian ]; then
        unpack_debian_postgres "$place/files" >&2
    else
        echo "Install PostgreSQL or micromamba, or name the folder that holds initdb in POSTGRES_BIN." >&2
        return 1
    fi
    "$POSTGRES_BIN/postgres" --version >&2 && touch "$place/installed"
}

[ -n "${POSTGRES_BIN:-}" ] || find_postgres
export POSTGRES_BIN
