package cli

import (
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/tailrace-go/tailrace/deadletter"
	"github.com/tailrace-go/tailrace/internal/timetext"
	"github.com/tailrace-go/tailrace/triage"
)

func reasonNames() (names []string) {
	for _, reason := range deadletter.Reasons() {
		names = append(names, string(reason))
	}
	return names
}

var filterNames = []string{"reason", "cause", "origin", "since", "before", "error", "id", "trace-id", "where", "limit"}

// filterFlags select letters, in the same way for every command.
type filterFlags struct {
	filter  triage.Filter
	reasons []string
	period  periodFlags
	limit   uint32
}

func addFilterFlags(command *cobra.Command) *filterFlags {
	f, flags := &filterFlags{}, command.Flags()
	flags.StringSliceVar(&f.reasons, "reason", nil, "only letters with this `REASON`: "+strings.Join(reasonNames(), ", "))
	flags.StringSliceVar(&f.filter.Causes, "cause", nil, "only letters of this `CAUSE`, as triage prints it")
	flags.StringArrayVar(&f.filter.Origins, "origin", nil, "only letters that failed in this `QUEUE` or topic")
	f.period.addTo(command, "letters that last failed")
	flags.StringVar(&f.filter.ErrorText, "error", "", "only letters whose error holds this `TEXT`, in any letter case")
	flags.StringArrayVar(&f.filter.IDs, "id", nil, "only the letter with this `ID` or message id")
	flags.StringSliceVar(&f.filter.TraceIDs, "trace-id", nil, "only letters of the trace with this `ID`")
	flags.StringVar(&f.filter.Where, "where", "", "only letters that meet this `CONDITION`, such as 'payload.total > 100 && headers.tenant == \"eu\"'")
	flags.Uint32Var(&f.limit, "limit", 0, "stop after `N` letters (default all)")
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		if name == "message-id" {
			name = "id"
		}
		return pflag.NormalizedName(name)
	})
	completeWith(command, "reason", reasonNames()...)
	return f
}

// parse takes further ids from the command's arguments.
func (f *filterFlags) parse(command *cobra.Command, ids []string) (filter triage.Filter, err error) {
	filter = f.filter
	filter.IDs, filter.Limit = slices.Concat(filter.IDs, ids), int(f.limit)
	if slices.Contains(filter.IDs, "") {
		return filter, usagef("an ID is empty")
	}
	if command.Flags().Changed("limit") && f.limit == 0 { // A count that came out as 0 must not select everything.
		return filter, usagef("--limit is 0; leave it out for all letters")
	}
	for _, name := range f.reasons {
		reason, err := deadletter.ParseReason(strings.TrimSpace(name))
		if err != nil {
			return filter, usageError{err}
		}
		filter.Reasons = append(filter.Reasons, reason)
	}
	if filter.Since, filter.Before, err = f.period.parse(); err != nil {
		return filter, err
	}
	if _, err := filter.Matcher(); err != nil {
		return filter, usagef("--where: %v", err)
	}
	return filter, nil
}

// narrowingFlags spells out the part of a filter that can select some of a cause's letters and not others.
func narrowingFlags(filter *triage.Filter) (flags []string) {
	add := func(name string, values ...string) {
		for _, value := range values {
			if value != "" {
				flags = append(flags, name, value)
			}
		}
	}
	add("--since", unlessZero(filter.Since.IsZero(), formatTime(filter.Since, time.RFC3339Nano)))
	add("--before", unlessZero(filter.Before.IsZero(), formatTime(filter.Before, time.RFC3339Nano)))
	add("--error", filter.ErrorText)
	add("--id", filter.IDs...)
	add("--trace-id", filter.TraceIDs...)
	add("--where", strings.NewReplacer("\n", " ", "\t", " ").Replace(filter.Where))
	return flags
}

type periodFlags struct{ since, before string }

func (p *periodFlags) addTo(command *cobra.Command, what string) {
	command.Flags().StringVar(&p.since, "since", "", "only "+what+" at or after this `TIME`: an age such as 2h or 7d, a date (UTC), or RFC 3339")
	command.Flags().StringVar(&p.before, "before", "", "only "+what+" before this `TIME`")
}

func (p *periodFlags) parse() (since, before time.Time, err error) {
	if since, err = parseTimeFlag("since", p.since); err != nil {
		return since, before, err
	}
	before, err = parseTimeFlag("before", p.before)
	if err == nil && !before.IsZero() && !since.Before(before) {
		err = usagef("--since %s is not earlier than --before %s, so nothing could match", p.since, p.before)
	}
	return since, before, err
}

func parseTimeFlag(name, text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	t, err := timetext.ParseTime(text, time.Now())
	if err != nil {
		return t, usagef("--%s: %v", name, err)
	}
	return t, nil
}

// ageFlag is a duration that also takes days.
type ageFlag time.Duration

func (a *ageFlag) Type() string { return "duration" }

func (a *ageFlag) String() string {
	if *a == 0 {
		return ""
	}
	return time.Duration(*a).String()
}

func (a *ageFlag) Set(text string) error {
	age, err := timetext.ParseAge(text)
	*a = ageFlag(age)
	return err
}

// refuseEmptyFlags keeps an unset shell variable from widening a selection, or from falling back on a default.
func refuseEmptyFlags(command *cobra.Command) (err error) {
	command.Flags().Visit(func(flag *pflag.Flag) {
		empty := flag.Value.Type() == "string" && flag.Value.String() == ""
		if list, ok := flag.Value.(pflag.SliceValue); ok {
			empty = len(list.GetSlice()) == 0 || slices.Contains(list.GetSlice(), "")
		}
		if empty && err == nil {
			err = usagef("--%s is empty", flag.Name)
		}
	})
	return err
}
