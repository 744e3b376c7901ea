package cli

import (
	"cmp"
	"fmt"
	"io"

	"github.com/tailrace-go/tailrace/internal/safetext"
	"github.com/tailrace-go/tailrace/triage"
)

// tense has the verbs for a replay's plan or result.
type tense struct{ replayed, left string }

var (
	planned  = tense{"would replay", "would leave"}
	intended = tense{"will replay", "will leave"}
	done     = tense{"replayed", "left"}
)

func (a *app) printReport(report *triage.Report, verbs tense) error {
	if a.json {
		return a.printJSON(report)
	}
	printGroups(a.out, report, verbs)
	return a.out.Flush()
}

func printGroups(out io.Writer, report *triage.Report, verbs tense) {
	if report.Replayed == 0 {
		fmt.Fprintln(out, verbs.replayed, countLetters(0))
	}
	for _, group := range report.Groups {
		letters := fmt.Sprintf("%s (%s)", countLetters(group.Count), group.Reason)
		target := formatQueue(group.Target, group.Inferred)
		if group.FanOut {
			target = "topic " + target + ", which reaches every group"
		}
		switch {
		case group.LeftBecause != "":
			fmt.Fprintf(out, "%s %s: %s\n", verbs.left, letters, explain(group, target))
		case group.Unverified:
			fmt.Fprintf(out, "%s %s to %s (UNVERIFIED: %s)\n", verbs.replayed, letters, target, unverified)
		default:
			fmt.Fprintf(out, "%s %s to %s\n", verbs.replayed, letters, target)
		}
	}
	for _, warning := range report.Warnings {
		fmt.Fprintln(out, "warning:", safetext.Line(warning))
	}
	if report.Gone > 0 {
		fmt.Fprintln(out, countLetters(report.Gone), "had already left the queue")
	}
	if verbs == done {
		printCanaries(out, report.Canaries)
	} else if len(report.Canaries) > 0 {
		fmt.Fprintf(out, "canary: %s, each sent in growing waves, and stopped if one fails\n", countOf(len(report.Canaries), "cause"))
	}
}

const unverified = "only headers, which a producer can forge, say that it parks here"

func explain(group triage.Group, target string) string {
	switch group.LeftBecause {
	case triage.NeedsConsent:
		return "its origin is " + target + "; pass --fan-out, --to QUEUE or --to-topic TOPIC"
	case triage.NeedsTrust:
		return "its origin is " + target + ", but " + unverified + "; name it with --origin, or pass --trust-origins"
	case triage.NeedsDecision:
		return fmt.Sprintf("%s, then pass --reason %s", group.Reason.Remedy(), group.Reason)
	case triage.ReplayedOften:
		return "already replayed three times; pass --force"
	case triage.NoTarget:
		return "its origin is " + target + "; pass --to QUEUE or --to-topic TOPIC"
	case triage.NotStored:
		return formatQueue(group.Target, false) + " did not confirm their copies"
	case triage.NoRoom:
		return "the backlog of " + target + " is not falling; start its consumer, or raise --max-backlog if the queue has the room"
	case triage.CanaryStopped:
		return "stopped by the canary"
	default:
		return "the replay ended first"
	}
}

func printCanaries(out io.Writer, canaries []triage.Canary) {
	for i, c := range canaries {
		if i == shownCauses {
			fmt.Fprintf(out, "… and %s more; --json prints them\n", countOf(len(canaries)-i, "cause"))
			return
		}
		var verdict string
		switch c.Verdict {
		case triage.Passed:
			verdict = fmt.Sprintf("%s: %d handled at the first attempt, %d not", good("passed"), c.Passed, c.Failed)
		case triage.NotSeenAgain:
			verdict = fmt.Sprintf("not seen again: %d came back, and the consumer gives no receipts", c.Failed)
		case triage.Failed:
			verdict = fmt.Sprintf("%s: %d failed again", bad("failed"), c.Failed)
		case triage.Silent:
			verdict = bad("silent") + ": nothing took or finished them; is the consumer running? See --patience and --no-canary"
		case triage.Untried:
			verdict = "held back, as too many other causes failed; name it with --cause"
		default:
			verdict = "no verdict"
		}
		fmt.Fprintf(out, "cause %s: sent %d of %d; %s\n", cmp.Or(c.Cause, "(others)"), c.Sent, c.Letters, verdict)
	}
}
