package main

// Under systemd only root may read the key file, and a credential would be copied only when the daemon starts.
// So p2pd-key.service runs this command, which keeps a copy up to date for the daemon. It has no network.

import (
	"context"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/google/renameio/v2"
	"github.com/spf13/cobra"

	"p2pd/internal/keyfile"
)

// keyCopyMode lets only the daemon's user read the copy. The daemon's group is that of its clients.
const keyCopyMode = 0o400

func copyKeyCommand() *cobra.Command {
	return &cobra.Command{
		Use: "copy-key FILE COPY", Short: "Keep a copy of a key file up to date", Hidden: true, Args: takes(2, 2),
		RunE: func(cmd *cobra.Command, args []string) error {
			log := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), nil))
			return keepKeyCopy(cmd.Context(), args[0], args[1], log)
		},
	}
}

// keepKeyCopy runs until ctx ends, or until the copy cannot be written.
func keepKeyCopy(ctx context.Context, source, target string, log *slog.Logger) error {
	first := keyfile.Reread(source)
	if first.Err != nil {
		log.Error("there is no key to copy", "cause", first.Err)
	}
	err := updateKeyCopy(first, target, log)
	if err != nil {
		return err
	}
	serviceManager{log: log}.ready()

	ctx, stop := context.WithCancel(ctx)
	defer stop()
	keyfile.Watch(ctx, source, func(content keyfile.Content) {
		err = updateKeyCopy(content, target, log)
		if err != nil {
			stop()
		}
	})
	return err
}

// updateKeyCopy passes faults on too, so that the daemon reports them in its status.
// It copies a text that holds no key, and removes the copy of a file that cannot be read.
func updateKeyCopy(content keyfile.Content, target string, log *slog.Logger) error {
	if content.Err != nil {
		err := os.Remove(target)
		if errors.Is(err, fs.ErrNotExist) {
			return nil
		}
		log.Error("there is no key to copy", "cause", content.Err)
		return err
	}

	current := keyfile.Reread(target)
	if current.Err == nil && current.Text == content.Text {
		return nil
	}
	log.Info("copying the key file", "to", target)
	return renameio.WriteFile(target, []byte(content.Text), keyCopyMode, renameio.WithTempDir(filepath.Dir(target)))
}
