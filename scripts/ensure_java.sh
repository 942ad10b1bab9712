#!/bin/sh
# Make sure that Spark will find Java 17 or later, installing it from the system's packages if need be.
set -u

has_java() {
    # Spark prefers JAVA_HOME to the PATH. Java 8 calls itself 1.8, which reads as 1.
    major=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1 | sed -n 's/.* version "\([0-9][0-9]*\).*/\1/p')
    [ "${major:-0}" -ge 17 ]
}

has() {
    command -v "$1" >/dev/null
}

fail() {
    echo "Spark needs Java 17 or later. $1" >&2
    exit 1
}

has_java && exit 0
[ -z "${JAVA_HOME:-}" ] || fail "JAVA_HOME is $JAVA_HOME, which has none: point it at one, or unset it."

if has apt-get; then
    # Each release of Debian and Ubuntu has at least one of the two.
    install="apt-get update -qq; apt-get install -y -qq openjdk-17-jre-headless || apt-get install -y -qq openjdk-21-jre-headless"
elif has dnf; then
    install="dnf install -y -q java-17-openjdk-headless || dnf install -y -q java-21-openjdk-headless"
elif has brew; then
    fail "Install it with: brew install --cask temurin@17"
else
    fail "Install OpenJDK 17 or 21, and put its java on the PATH or set JAVA_HOME."
fi

if [ "$(id -u)" -eq 0 ]; then
    as_root=""
elif sudo -n true 2>/dev/null; then
    as_root="sudo -n"
else
    fail "Install it with: sudo sh -c '$install'"
fi

echo "Installing Java from the system's packages"
$as_root env DEBIAN_FRONTEND=noninteractive sh -c "$install" >/dev/null ||
    fail "This failed to install it: $install"
has_java || fail "It is installed, but an older java comes first on the PATH: set JAVA_HOME to the new one."
