// Package version names this build.
package version

import "runtime/debug"

// Release is also the version in python/pyproject.toml.
const Release = "0.1.0"

// String returns the release, and the commit if the build recorded one.
func String() string {
	const shortCommit = 12
	if info, ok := debug.ReadBuildInfo(); ok {
		for _, setting := range info.Settings {
			if setting.Key == "vcs.revision" && len(setting.Value) >= shortCommit {
				return Release + "+" + setting.Value[:shortCommit]
			}
		}
	}
	return Release
}
