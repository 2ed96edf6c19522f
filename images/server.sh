#!/bin/sh
# `atoll` in the server's image, for the server and for `docker compose exec` alike. It turns secrets into
# variables, and gives up root for a user who may use the Docker socket.
set -eu

for secret in /run/secrets/*; do
    name=$(basename "$secret" | tr 'a-z.-' 'A-Z__')
    if [ -f "$secret" ] && [ -r "$secret" ]; then
        value=$(cat "$secret")
        export "$name=$value"
    elif [ -f "$secret" ]; then
        echo "atoll: cannot read $secret" >&2
    fi
done

# So that `atoll status` and the like find the demo.
if [ -z "${ATOLL_REPO_URL:-}" ] && [ "${1:-}" != serve ] && [ -d atoll-demo ]; then
    cd atoll-demo
fi

if [ "$(id -u)" != 0 ]; then
    exec /usr/local/libexec/atoll "$@"
fi
group=$(stat -c %g /var/run/docker.sock 2>/dev/null || id -g atoll)
exec setpriv --reuid atoll --regid atoll --groups "$group" /usr/local/libexec/atoll "$@"
