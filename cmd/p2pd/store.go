package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"

	"p2pd/client"
)

// maxNodesShown keeps a row of a large cluster on one line. The JSON has them all.
const maxNodesShown = 4

// onStore makes cmd a client of the versions under a token.
func onStore(cmd *cobra.Command, run func(ctx context.Context, s *client.Store, args []string) error) *cobra.Command {
	var timeout time.Duration
	token := cmd.Flags().String("token", "", "`text` that keeps jobs apart; as P2PD_TOKEN, other users cannot see it")
	cmd.Flags().Var(parsed(&timeout, parseDuration, "30m"), "timeout", "`time` after which to give up")
	return attached(cmd, func(cmd *cobra.Command, d *client.Daemon, args []string) error {
		ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
		defer cancel()
		return run(ctx, d.Store(*token), args)
	})
}

func parseVersion(text string) (int64, error) {
	version, err := strconv.ParseInt(text, 10, 64)
	if err != nil || version < 0 {
		return 0, errors.New("not a version's number, as `p2pd store list` shows it")
	}
	return version, nil
}

// parseOneVersion refuses 0, which to the client means any or all.
func parseOneVersion(text string) (int64, error) {
	version, err := parseVersion(text)
	if err == nil && version == 0 {
		err = errors.New("no version is numbered 0")
	}
	return version, err
}

func parseMetadata(text string) (json.RawMessage, error) {
	if !json.Valid([]byte(text)) || !utf8.ValidString(text) {
		return nil, errors.New(`not JSON, such as '{"step": 3}'`)
	}
	return json.RawMessage(text), nil
}

// printMoved has JSON for scripts, which need the number for the next --newer-than.
func printMoved(cmd *cobra.Command, asJSON bool, verb, name string, version int64, direction string, s client.FileSummary) error {
	out := cmd.OutOrStdout()
	printNotes(cmd.ErrOrStderr(), s)
	if asJSON {
		return printJSON(out, map[string]any{
			"name": name, "version": version, "metadata": s.Metadata, "path": s.Path,
			"files": s.Files, "tensors": s.Tensors, "bytes": s.Bytes, "reused": s.Reused, "deleted": s.Deleted,
			"notes": append([]string{}, s.Notes...),
		})
	}
	fmt.Fprintf(out, "%s %s version %d %s %s: %s\n", verb, printable(name), version, direction, printable(s.Path), describeFiles(s))
	return nil
}

func publishCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "publish NAME PATH", Short: "Make a file or a checkpoint folder the newest version of a name", Args: takes(2, 2)}
	var metadata json.RawMessage
	cmd.Flags().Var(parsed(&metadata, parseMetadata, ""), "metadata", "`JSON` that comes back with the version, such as '{\"step\": 3}'")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return onStore(cmd, func(ctx context.Context, s *client.Store, args []string) error {
		if metadata != nil {
			s = s.WithMetadata(metadata)
		}
		version, summary, err := s.PublishPath(ctx, args[0], args[1])
		if err != nil {
			return err
		}
		summary.Metadata = metadata
		return printMoved(cmd, *asJSON, "published", args[0], version, "from", summary)
	})
}

func fetchCommand() *cobra.Command {
	var options client.FetchOptions
	cmd := &cobra.Command{Use: "fetch NAME PATH", Short: "Wait for a published version, and write it to a file or a folder", Args: takes(2, 2)}
	cmd.Flags().Var(parsed(&options.NewerThan, parseVersion, ""), "newer-than", "wait for a version above this `number`")
	cmd.Flags().Var(parsed(&options.Version, parseOneVersion, ""), "version", "get the version with this `number` (default: the newest)")
	cmd.Flags().StringArrayVar(&options.Keys, "tensor", nil, "`name` of a tensor to get, and not the rest; may be repeated")
	declareDelete(cmd, &options.Delete)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return onStore(cmd, func(ctx context.Context, s *client.Store, args []string) error {
		bar := &progress{out: cmd.ErrOrStderr()}
		_, _, watched := terminalSize(bar.out)
		if watched {
			options.Progress = bar.update
			fmt.Fprintf(bar.out, "waiting for %s\r", printable(args[0]))
		}
		version, summary, err := s.FetchPath(ctx, args[0], args[1], options)
		if watched {
			bar.clear()
		}
		if err != nil {
			return err
		}
		return printMoved(cmd, *asJSON, "fetched", args[0], version, "into", summary)
	})
}

func storeCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "store", Short: "List or delete published versions", Args: noCommand, RunE: showHelp}
	cmd.AddCommand(listCommand(), deleteCommand())
	return cmd
}

func listCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "list [NAME]", Short: "Show the versions that any node holds", Args: takes(0, 1)}
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return onStore(cmd, func(ctx context.Context, s *client.Store, args []string) error {
		in, err := s.Versions(ctx, strings.Join(args, ""))
		out := cmd.OutOrStdout()
		if err != nil {
			return err
		} else if *asJSON {
			return printJSON(out, in)
		}
		var rows [][]string
		for _, v := range in.Versions {
			age := secondsText(max(0, time.Since(v.Published).Seconds()))
			rows = append(rows, []string{
				v.Name, fmt.Sprint(v.Version), bytesText(v.Bytes), fmt.Sprint(v.Tensors), age,
				nodesText(v.Whole), nodesText(v.Partial), metadataText(v.Metadata),
			})
		}
		printTable(out, withHeader(rows, "NAME", "VERSION", "SIZE", "TENSORS", "AGE", "WHOLE ON", "IN PART ON", "METADATA"))
		if len(rows) == 0 {
			fmt.Fprintln(out, "no node holds such a version under this token")
		}
		printSilent(out, in, "")
		return nil
	})
}

func deleteCommand() *cobra.Command {
	var version int64
	cmd := &cobra.Command{Use: "delete NAME", Short: "Remove the versions of a name from every node", Args: takes(1, 1)}
	cmd.Flags().Var(parsed(&version, parseOneVersion, ""), "version", "remove only the version with this `number`")
	return onStore(cmd, func(ctx context.Context, s *client.Store, args []string) error {
		in, err := s.Delete(ctx, args[0], version)
		if err == nil {
			fmt.Fprintf(cmd.OutOrStdout(), "deleted %s of %s\n", count(len(in.Versions), "version"), printable(args[0]))
			printSilent(cmd.OutOrStdout(), in, "; they follow at the next fetch or list")
		}
		return err
	})
}

func printSilent(out io.Writer, in client.Inventory, suffix string) {
	if len(in.Silent) > 0 {
		printProse(out, "", "no answer from "+strings.Join(in.Silent, ", ")+suffix)
	}
	if in.Doubt != "" {
		printProse(out, "", in.Doubt)
	}
}

// metadataText encodes the JSON anew, since a publisher may have escaped every letter that is not ASCII.
func metadataText(metadata []byte) string {
	decoder := json.NewDecoder(bytes.NewReader(metadata))
	decoder.UseNumber()
	var value any
	if err := decoder.Decode(&value); err != nil || value == nil {
		return "-"
	}

	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // what was decoded can be encoded
	return strings.TrimSpace(text.String())
}

func nodesText(nodes []string) string {
	switch {
	case len(nodes) == 0:
		return "-"
	case len(nodes) > maxNodesShown:
		return count(len(nodes), "node")
	}
	return strings.Join(nodes, " ")
}
