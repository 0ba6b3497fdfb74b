package main

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"p2pd/client"
)

func benchCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "bench NODE", Short: "Measure the links to a node, which need only be running", Args: takes(1, 1)}
	var duration time.Duration
	cmd.Flags().Var(parsed(&duration, parseDuration, "3s"), "duration", "`time` for which to send")
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	return attached(cmd, func(cmd *cobra.Command, d *client.Daemon, args []string) error {
		result, err := d.Bench(cmd.Context(), args[0], duration)
		if err != nil {
			return err
		}
		if *asJSON {
			return printJSON(cmd.OutOrStdout(), result)
		}
		elapsed := time.Duration(result.Seconds * float64(time.Second))
		fmt.Fprintf(cmd.OutOrStdout(), "%s to %s: %s in %.1f s over %s\n\n",
			rateText(result.Bytes, elapsed), printable(args[0]), bytesText(result.Bytes), result.Seconds, count(len(result.Links), "link"))
		printShares(cmd.OutOrStdout(), result.Links)
		return nil
	})
}
