package main

import (
	"os"
	"path/filepath"
	"strings"
)

const (
	// runVariable tells python/src/_p2pd_run.py to act. It lists the usageSocket of each `p2pd run` that a process is under.
	runVariable    = "P2PD_RUN"
	socketVariable = "P2PD_SOCKET"
	pluginFile     = "libnccl-net-p2pd.so"
)

// besideBinary are the folders in which the Python package may be, from the folder of the p2pd that came with it.
var besideBinary = []string{
	".",                                // the package's own copy of p2pd
	"../lib*/python3*/*-packages/p2pd", // a virtual environment, --user or --prefix
	"../p2pd",                          // pip install --target
	"../python/src/p2pd",               // a checkout's bin
	"../../python/src/p2pd",            // a checkout's .venv
}

// systemFolders are where the .deb and the image have the plugin. The loader searches them by itself.
var systemFolders = []string{"/usr/lib/*-linux-gnu", "/usr/lib", "/usr/lib64", "/usr/local/lib"}

// pluginLocation says how a program that is not PyTorch can load the NCCL plugin. PyTorch finds its own package's.
type pluginLocation struct {
	isFound        bool
	isOnLoaderPath bool
	folder         string // of the Python package that this binary came with, if it did
}

func findPlugin(binary string) pluginLocation {
	var plugin pluginLocation
	for _, pattern := range besideBinary {
		folder := folderWithPlugin(filepath.Join(filepath.Dir(binary), pattern))
		if folder != "" && cameWith(binary, folder) {
			plugin.folder = folder
			break
		}
	}

	searched := append(filepath.SplitList(os.Getenv("LD_LIBRARY_PATH")), systemFolders...)
	for _, pattern := range searched {
		if folderWithPlugin(pattern) != "" {
			plugin.isOnLoaderPath = true
		}
	}

	plugin.isFound = plugin.isOnLoaderPath || plugin.folder != ""
	return plugin
}

// cameWith keeps a stranger's folder off LD_LIBRARY_PATH. For a binary in /tmp/download, anyone can make /tmp/p2pd.
func cameWith(binary, folder string) bool {
	program, err := os.Stat(binary)
	if err != nil {
		return false
	}
	library, err := os.Stat(folder)
	if err != nil || library.Mode()&os.ModeSticky != 0 { // It is a folder such as /tmp itself.
		return false
	}
	for ; !strings.HasPrefix(binary, folder+"/") && folder != "/"; folder = filepath.Dir(folder) {
		if !belongsTo(folder, ownerOf(program)) {
			return false
		}
	}
	return true
}

func belongsTo(path string, owner int) bool {
	info, err := os.Lstat(path)
	return err == nil && (ownerOf(info) == owner || isTrusted(ownerOf(info)))
}

func folderWithPlugin(pattern string) string {
	matches, _ := filepath.Glob(filepath.Join(pattern, pluginFile)) // A path that is no valid pattern matches nothing.
	if len(matches) == 0 {
		return ""
	}
	return filepath.Dir(matches[0])
}

// selectsPlugin tells whether a value of NCCL's names p2pd's plugin and no other, by its name or by a path.
func selectsPlugin(value string) bool {
	return value == "p2pd" || !strings.Contains(value, ",") && filepath.Base(value) == pluginFile
}

// environment is the variables that the command gets in place of this process's.
type environment map[string]string

func jobEnvironment(folder string, kept keeperReport, plugin pluginLocation) environment {
	env := environment{
		runVariable:  joinPaths(kept.Usage, os.Getenv(runVariable)),
		"PYTHONPATH": joinPaths(folder, os.Getenv("PYTHONPATH")),
		// An NCCL that cannot load the plugin then fails, and does not go on over its own sockets.
		"NCCL_NET": "p2pd",
	}
	if kept.Socket != "" {
		env[socketVariable] = kept.Socket
	}

	if !selectsPlugin(os.Getenv("NCCL_NET_PLUGIN")) {
		env["NCCL_NET_PLUGIN"] = "p2pd"
	}
	// docs/nccl.md explains these two.
	env.setDefault("NCCL_NET_PLUGIN_REF_COUNT", "1")
	env.setDefault("NCCL_DEBUG", "WARN")

	// A copy that the loader finds already comes first, since it was installed with the node's daemon.
	if plugin.isFound && !plugin.isOnLoaderPath {
		env["LD_LIBRARY_PATH"] = joinPaths(os.Getenv("LD_LIBRARY_PATH"), plugin.folder)
	}
	return env
}

func (env environment) setDefault(name, value string) {
	if os.Getenv(name) == "" {
		env[name] = value
	}
}

// list returns these variables, and this process's others.
func (env environment) list() []string {
	var list []string
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if _, isReplaced := env[name]; !isReplaced {
			list = append(list, entry)
		}
	}
	for name, value := range env {
		list = append(list, name+"="+value)
	}
	return list
}

// joinPaths adds no empty entry, which would stand for the working folder.
func joinPaths(first, second string) string {
	if first == "" || second == "" {
		return first + second
	}
	return first + string(filepath.ListSeparator) + second
}
