// Asks Tidegate whether a TCP connection or a UDP session may go on, before NGINX connects upstream.

// A refused UDP session stays open this long, and NGINX drops its datagrams. Otherwise each would start a new session,
// and cost a check.
const UDP_REFUSAL_MS = 1000;

/**
 * Keeps the ticket and the rates in their variables. Throws if there is no decision.
 * @param {NginxStreamRequest} session
 * @returns {Promise<boolean>}
 */
async function isAllowed(session) {
    // A connection has no URI, and Tidegate wants to be told so.
    const headers = { 'X-Tidegate-Peer': session.remoteAddress, 'X-Tidegate-Uri': '' };
    const reply = await ngx.fetch(String(session.variables.tidegate_url), { headers });
    if (reply.status !== 200 && reply.status !== 403) {
        throw new Error(`it answered ${reply.status}`);
    }
    session.variables.tidegate_ticket = reply.headers.get('X-Tidegate-Ticket') || '';
    session.variables.tidegate_download = reply.headers.get('X-Tidegate-Download') || '0';
    session.variables.tidegate_upload = reply.headers.get('X-Tidegate-Upload') || '0';
    return reply.status === 200;
}

/**
 * @param {boolean} allowedOnError
 * @returns {(session: NginxStreamRequest) => Promise<void>}
 */
function handler(allowedOnError) {
    return async (session) => {
        const allowed = await isAllowed(session).catch((error) => {
            session.error(`Tidegate gave no decision: ${error}`);
            return allowedOnError;
        });
        if (allowed) {
            session.allow();
        } else if (session.variables.protocol === 'UDP') {
            setTimeout(() => session.deny(), UDP_REFUSAL_MS);
        } else {
            session.deny();
        }
    };
}

export default { failOpen: handler(true), failClosed: handler(false) };
