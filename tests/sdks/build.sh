#!/usr/bin/env bash
# Downloads the Java and Go SDKs, and compiles their cases into build/. It needs no Python.
set -euo pipefail
cd "$(dirname "$0")"

# The cases run once and briefly, so neither compiler is asked to optimise.
MAVEN_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC ${MAVEN_OPTS:-}" \
  mvn --batch-mode --quiet --file "$PWD/java" compiler:testCompile dependency:build-classpath &
maven=$!
status=0
cd go
CGO_ENABLED=0 go test -c -o ../build/go-cases \
  -vet=off -gcflags='all=-N -l -dwarf=false' -ldflags='-s -w' || status=$?
wait "$maven"
exit "$status"
