#!/usr/bin/env bash
# Runs the tests that a build tag adds, and not those that "make test" has run.
#
#   hack/test-tag.sh TAG [GO TEST FLAG...]
set -euo pipefail
cd "$(dirname "$0")/.."

tag=${1:?usage: hack/test-tag.sh TAG [GO TEST FLAG...]}
shift
go=${GO:-go}

test_files() {
	"$go" list "$@" -f '{{range .TestGoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}{{range .XTestGoFiles}}{{$.Dir}}/{{.}}{{"\n"}}{{end}}' ./... | sort
}

without=$(test_files)
with=$(test_files -tags "$tag")
mapfile -t files < <(comm -13 <(echo "$without") <(echo "$with"))
if ((${#files[@]} == 0)); then
	echo "test-tag: no test has the build tag $tag" >&2
	exit 1
fi

mapfile -t packages < <(dirname "${files[@]}" | sort -u)
tests=$(sed -nE 's/^func (Test\w*)\(\w+ \*testing\.T\).*/\1/p' "${files[@]}" | sort -u | paste -sd '|')
exec "$go" test -tags "$tag" -count=1 -run "^($tests)\$" "$@" "${packages[@]}"
