#!/bin/sh
# Stands in for pserver. $FAKE_SERVER is shell code that it runs once it is ready.
echo "arguments: $* token: $SLUICE_TOKEN restart: $SLUICE_RESTART"
trap 'echo "got SIGTERM"; exit "${FAKE_STOP_STATUS:-0}"' TERM
eval "${FAKE_START:-}"
while [ "$1" != --port-file ]; do shift; done
echo $((1024 + $$ % 60000)) >"$2.new" && mv "$2.new" "$2"
eval "${FAKE_SERVER:-}"
sleep 100 &
wait
