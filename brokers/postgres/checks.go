package postgres

import (
	"github.com/tailrace-go/tailrace/brokers/driver"
	"github.com/tailrace-go/tailrace/internal/sqlqueue"
)

const ownTables = `SELECT relname::text FROM pg_class WHERE relname LIKE 'tailrace\_%' AND relkind = 'r' AND pg_table_is_visible(oid)`

var checks = []sqlqueue.Check{
	{
		Query: `SELECT name FROM pg_settings WHERE name IN ('fsync', 'full_page_writes') AND setting = 'off' ORDER BY name`,
		Finding: driver.Finding{
			Check: "durability", Severity: driver.SeverityWarning,
			Problem: "it is off, so a power cut can lose confirmed messages, or corrupt the database",
			Fix:     "ALTER SYSTEM SET fsync = on; ALTER SYSTEM SET full_page_writes = on; SELECT pg_reload_conf();",
		},
	},
	{
		Query: `SELECT name FROM pg_settings WHERE name = 'synchronous_commit' AND setting = 'off'`,
		Finding: driver.Finding{
			Check: "durability", Severity: driver.SeverityWarning,
			Problem: "it is off. Tailrace turns it on for its own commits, but a crash can undo a transaction of yours with what it published",
			Fix:     "Set synchronous_commit to on for the server, the database or the role.",
		},
	},
	{
		Query: ownTables + ` AND relpersistence <> 'p'`,
		Finding: driver.Finding{
			Check: "unlogged-table", Severity: driver.SeverityWarning,
			Problem: "the table is unlogged, so a crash empties it, and no standby has it",
			Fix:     "Run ALTER TABLE with SET LOGGED on it.",
		},
	},
	{
		Query: `SELECT name FROM pg_settings WHERE name = 'autovacuum' AND setting = 'off' UNION ALL ` + ownTables +
			` AND EXISTS (SELECT FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled' AND NOT option_value::boolean)`,
		Finding: driver.Finding{
			Check: "autovacuum", Severity: driver.SeverityWarning,
			Problem: "autovacuum is off, so the space of handled messages is never reused, and the disk fills",
			Fix:     "Turn autovacuum on for the server and for Tailrace's tables.",
		},
	},
	{
		Query: `SELECT 'process ' || pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'
			AND coalesce(backend_xid, backend_xmin) IS NOT NULL AND xact_start < clock_timestamp() - interval '10 minutes'`,
		Finding: driver.Finding{
			Check: "long-transaction", Severity: driver.SeverityWarning,
			Problem: "its transaction has been open for over 10 minutes. Until it ends, handled messages cannot be cleared away, and claims slow down",
			Fix:     "End that transaction, and set idle_in_transaction_session_timeout.",
		},
	},
}
