# Sourced by the checks that try this checkout as a user's program would.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
module=$(cd "$root" && go list -m)
# The packages that programs import. embedtest is not among them: it is etcd's server.
libraries=$(cd "$root" && go list ./watchstream/... | grep -v /internal/)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# new_program PACKAGE... changes to a new module that imports the packages from this checkout.
new_program() {
	cd "$(mktemp -d -p "$work")"
	go mod init example.com/program 2>/dev/null
	go mod edit -require "$module@v0.0.0" -replace "$module=$root"
	{
		echo 'package main'
		printf 'import _ "%s"\n' "$@"
	} >imports.go
}
