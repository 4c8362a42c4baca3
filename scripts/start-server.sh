#!/usr/bin/env bash
# Sourced by scripts that need a server of their own. It makes $scratch, and removes both when the script ends.

scratch=$(mktemp -d)
server_pid=

clean_up() {
  if [[ -n $server_pid ]] && kill "$server_pid" 2>/dev/null; then wait "$server_pid" || true; fi
  rm -rf "$scratch"
}
trap clean_up EXIT

# Runs `start_server PROGRAM ARGUMENT...` on free loopback ports until it is ready, and points clients at it.
# If it exits instead, $scratch/server.log says why.
start_server() {
  : >"$scratch/server.log"
  "$@" --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0 2>>"$scratch/server.log" &
  server_pid=$!
  until [[ $(<"$scratch/server.log") =~ ready\ on\ ([0-9.:]+),\ metrics ]]; do
    if ! kill -0 "$server_pid" 2>/dev/null; then
      server_pid=
      return 1
    fi
    sleep 0.05
  done
  export QUERN_SERVER=${BASH_REMATCH[1]}
}
